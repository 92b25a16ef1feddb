"""Pages of packed records, in RAM and on disk, under one memory budget. The store never decides an order.

Memory is given back when the last reference to it goes: a page lives while the cache or any reader holds it.
"""
