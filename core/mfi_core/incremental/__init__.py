"""Incremental mining with a negative border (Thomas et al.; Chi et al.'s Moment).

The counts of the frequent itemsets are kept from one result to the next, so that the cost of a
result is proportional to the number of baskets inserted and evicted since the previous one.
"""
