"""Signal processing on arrays: spectrograms, resampling, pitch and alignment."""
