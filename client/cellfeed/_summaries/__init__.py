"""Gene statistics, variable genes and pseudobulk, from sums that the servers take."""
