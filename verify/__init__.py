"""mAP, agreement, exactness, the verdict and its reports."""
