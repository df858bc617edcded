"""The module paths that pickles from commit 344ea35 refer to. Nothing else imports this."""
