"""TFRecord and ArrayRecord files, and the DMVR and TFDS layouts of the frames in them."""
