"""Whole copies of a store in another folder or an object store: `push`, `pull` and `mirror=`."""
