"""Reading and writing bytes. Only this package opens the files of a corpus."""
