"""Data sets, mAP, exactness and reports."""
