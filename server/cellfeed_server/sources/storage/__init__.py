"""Where bytes lie: local files, folders, zip archives, buckets and web servers."""
