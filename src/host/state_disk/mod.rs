//! The disk under `/var`: a header, then ext4 on dm-crypt on dm-integrity.

mod ext4;
mod find;
mod integrity;
mod volume;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

pub use find::find;
pub use volume::{Volume, close, mount};

/// Where the volume begins. The bytes before it are the header's.
pub const VOLUME_OFFSET: u64 = 2 << 20;
pub const MOUNT_POINT: &str = "/var";
/// Every file system and partition table leaves a mark this near the start.
const PROBE_BYTES: usize = 1 << 20;

/// Whether nothing was ever stored on the disk. One that is missing or unreadable is an error, and never blank.
pub fn is_blank() -> Result<bool> {
    starts_with_zeros(&find()?)
}

fn starts_with_zeros(device: &Path) -> Result<bool> {
    let mut start = vec![0; PROBE_BYTES];
    File::open(device)
        .and_then(|mut disk| disk.read_exact(&mut start))
        .with_context(|| format!("cannot read the state disk {}", device.display()))?;
    Ok(start.iter().all(|byte| *byte == 0))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn only_a_readable_disk_of_zeros_is_blank() {
        let disk = tempfile::NamedTempFile::new().unwrap();
        assert!(starts_with_zeros(disk.path()).is_err());
        disk.as_file().set_len(2 << 20).unwrap();
        assert!(starts_with_zeros(disk.path()).unwrap());
        disk.as_file().write_all_at(&[0x53, 0xef], 1080).unwrap();
        assert!(!starts_with_zeros(disk.path()).unwrap());
    }
}
