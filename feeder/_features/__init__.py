"""The values of one clip along one axis. Tracks are made from tracks; fields crop and pad them."""
