//! Clusters under QEMU on this machine.
