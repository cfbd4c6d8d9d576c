"""What happens to a call. Nothing here does I/O or knows Celery."""
