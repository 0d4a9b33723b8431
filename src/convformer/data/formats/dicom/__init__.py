"""DICOM: from files to frames, series and decoded sources, and from masks to SEG."""
