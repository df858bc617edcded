"""What `feeder init`, `check`, `show` and `bench` find out and write. Nothing here prints.

init:   `starter` writes what `draft` chooses; `segments` cuts long recordings at `silences`.
check:  `survey` says what is served, `deep` decodes it, `findings` judges it, `report` sums it up,
        and `exclusion` writes down the flagged clips.
show:   `preview` builds a batch, and `page` lays it out with `figures` and `playback`.
"""
