"""H-mine: frequent, closed and maximal itemsets.

Pei, Han, Lu, Nishio, Tang and Yang. Sections and algorithms in this package refer to their paper.

    In the paper                           Here
    F-list                                 mfi_core.projection.build_f_list
    H-struct, entry, hyper-link            hstruct.HStruct, hstruct.Entries
    header table, queue                    search.HeaderTables
    algorithm 1, H-mine(Mem)               search.mine_hstruct
    algorithm 2, H-mine in partitions      partitions.PartitionedMiner
    switch to FP-trees (section 3.2)       bitmap_search, mfi_core.fpmfi.bitmap_search

`HMine` chooses between the two algorithms.
"""
