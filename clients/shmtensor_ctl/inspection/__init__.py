"""`shmtensor-ctl inspect`: find the target, make one report of it, and show that in any form.

    a file, a folder or a model id --+                           +--> JSON, as it is
                                     +--> Checkpoint --> Report -+
    a live entry's manifest ---------+                           +--> cells --> text or page

1. `targets` works out what the user named, and describes it as a `Checkpoint`: a tree that says
   where each tensor's bytes are. That is the description which loading uses. A live entry is put
   in the same form, so the later steps do not know one kind of target from another.
2. `report` walks that tree once. It groups dotted keys into the modules that they come from, finds
   the tied tensors, and adds up the sizes. Bytes that several tensors view count once.
3. `cells` turns the report's facts into the strings of tables. `text` lays those out for a
   terminal and `page` as HTML, so the two always say the same.

No step reads a tensor's data, maps a segment, imports torch, or runs anything that a file names. So
it is quick for a model of any size, and safe for a file that no one has vetted. For the same reason
every string in a report is untrusted: `text` and `page` each escape all that they print.
"""
