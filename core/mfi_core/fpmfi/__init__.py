"""FpMFI-DS: the maximal frequent itemsets (MFIs) of a window.

Ao, Yan, Huang and Huang, "Mining Maximal Frequent Itemsets in Data Streams Based on FP-Tree". Line
numbers in this package refer to its figure 5. A node of the set enumeration tree has two
representations, depending on the size of its tail:

    In the paper       More than 64 tail items             At most 64 tail items
    FpMFI-DS(n)        sparse_search.search_sparse         bitmap_search.search_maximal
    n.FP-tree          conditional_base.ConditionalBase    search.bit_table
    n.MFI-tree         mfi_index.MfiIndex                  BitTables.mfis
    head(n)            ItemsetBuffer.head                  Node.head
    fre_tail(n)        ConditionalRows.tail                Node.tail
    ESEquivPS array    ConditionalBase.is_pruned           bits cleared in the parent's tail

`bitmap_search.Prunings` lists the four prunings. The root FP-tree and its tidlist are in
`mfi_core.fp_tree`.
"""
