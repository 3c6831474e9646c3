"""Each angiogram frame's time since injection, from a sheet, DICOM tags or its burned-in timer."""
