"""What is wrong with a dataset or a query, as findings; and describing a dataset."""
