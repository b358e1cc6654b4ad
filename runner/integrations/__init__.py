"""What knows another library's habits, in one place for each library."""
