"""Where bytes lie: local files, folders, zip archives and S3."""
