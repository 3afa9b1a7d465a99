"""The loop's `Runtime` for this process."""
