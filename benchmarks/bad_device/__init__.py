"""Bad and healthy devices under the detector and recovery. The command's --help lists the rows."""
