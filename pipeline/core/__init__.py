"""What every other folder uses: errors, options, the shapes of arrays, and examples in columns."""
