"""The limits on requests and replies. Each is well above what real use needs."""

MAX_HEADER_BYTES = 2**20  # of a request
MAX_REQUEST_BYTES = 64 * 2**20
MAX_FRAMES = 1024  # in a request
MAX_PREFETCH = 256
MAX_OPEN_REQUESTS = 2 * MAX_PREFETCH  # unfinished requests of one client
MAX_OPEN_BYTES = 4 * MAX_REQUEST_BYTES  # the size of all unfinished requests together
MAX_CLIENTS = 4096
MAX_WORLD_SIZE = 65_536
MAX_BATCH_SIZE = 65_536
MAX_BATCH_BYTES = 4 * 2**30
MAX_AXES = 8  # of an array in a batch
MAX_LAYOUT_CHANGES = 4096  # during one epoch
SPEAKERS_PER_REPLY = 100_000
# A reply's header holds a whole speaker table, unless the client asks for it in parts.
MAX_REPLY_HEADER_BYTES = 64 * 2**20
