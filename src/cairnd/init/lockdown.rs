//! Closes the kernel to root, and so to privileged pods, until the next boot.
//!
//! The command line could ask for this too, but then the owner's own modules could not load: Debian's kernel takes
//! only Debian's signatures. Those modules are measured with the root, and nothing else has run before this.

use std::fs;

use anyhow::{Context, Result};

const SYSCTLS: &str = include_str!("../../../initramfs/sysctls");

pub fn lock() -> Result<()> {
    set("/sys/module/module/parameters/sig_enforce", "1")?;
    // "integrity" would still let root read the kernel's memory.
    set("/sys/kernel/security/lockdown", "confidentiality")?;
    for line in super::entries(SYSCTLS) {
        let (name, value) = line.split_once(" = ").with_context(|| format!("{line:?} sets no sysctl"))?;
        set(&format!("/proc/sys/{}", name.replace('.', "/")), value)?;
    }
    Ok(())
}

fn set(path: &str, value: &str) -> Result<()> {
    fs::write(path, value).with_context(|| format!("cannot set {path} to {value}"))
}
