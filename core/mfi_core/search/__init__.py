"""What FpMFI-DS and H-mine share: bit tables, the itemset buffer, workspaces and limits."""
