"""The page of `diskreplay view`: go through a store's episodes, watch, label and drop them."""
