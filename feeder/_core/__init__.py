"""What every package needs: errors, settings, array types, keys and socket addresses."""
