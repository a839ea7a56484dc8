"""The verl checkpoint engine `mx_plugins`. Every `import verl` imports this package, so it imports nothing itself."""
