//! A slot that was booted once must not hold the machine: the next boot is of the other.

use std::fs::File;
use std::time::Duration;

use anyhow::Result;
use cairn_host::partitions::BootDisk;
use cairn_slots::Slots;

/// The agent gives up sooner. This is for one that hangs, or never gets that far.
pub const LIMIT: Duration = Duration::from_secs(30 * 60);

pub fn is_under_way() -> bool {
    matches!(look(), Ok(Some(true)))
}

/// Also where the disk is not found, since a new image may lack its driver.
pub fn may_be_under_way() -> bool {
    matches!(look(), Ok(Some(true) | None))
}

fn look() -> Result<Option<bool>> {
    let Some(disk) = BootDisk::find()? else { return Ok(None) };
    let file = File::open(disk.path)?;
    let on_trial = Slots::open(&file, disk.root_hash)?.is_on_trial()?;
    Ok(Some(on_trial))
}
