//! The ACPI power button, which the kernel presents as an input device.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use nix::libc;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{MissedTickBehavior, interval};

/// There is no udev to announce a device that appears late.
const SCAN_INTERVAL: Duration = Duration::from_secs(1);
const EV_KEY: u16 = 1;
const KEY_POWER: u16 = 116;
const DOWN: i32 = 1;

/// Resolves when the button is pressed. On a machine without one, it never does.
pub async fn pressed(root: &Path) -> Result<()> {
    let mut watched = BTreeSet::new();
    let mut readers = FuturesUnordered::new();
    let mut scan = interval(SCAN_INTERVAL);
    scan.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = scan.tick() => for name in buttons(root)? {
                if watched.insert(name.clone()) {
                    readers.push(async move { (wait_for_press(&root.join("dev/input").join(&name)).await, name) });
                }
            },
            Some((result, name)) = readers.next() => match result {
                // Not there yet, or unplugged: the next scan tries again.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::ENXIO)) => {
                    watched.remove(&name);
                }
                result => return result.with_context(|| format!("cannot read the power button {}", name.display())),
            },
        }
    }
}

/// The names of the event devices that have a power key.
fn buttons(root: &Path) -> Result<Vec<OsString>> {
    let devices = match fs::read_dir(root.join("sys/class/input")) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        devices => devices.context("cannot list the input devices")?,
    };
    let devices = devices.flatten().filter(|device| device.file_name().as_encoded_bytes().starts_with(b"event"));
    let keys = |device: &fs::DirEntry| fs::read_to_string(device.path().join("device/capabilities/key"));
    let buttons = devices.filter(|device| keys(device).is_ok_and(|bitmap| has_power_key(&bitmap)));
    Ok(buttons.map(|device| device.file_name()).collect())
}

/// The bitmap is written as 64-bit words in hex, the highest first.
fn has_power_key(bitmap: &str) -> bool {
    let word = bitmap.split_whitespace().nth_back(usize::from(KEY_POWER / 64));
    word.and_then(|word| u64::from_str_radix(word, 16).ok()).is_some_and(|word| word >> (KEY_POWER % 64) & 1 == 1)
}

async fn wait_for_press(path: &Path) -> io::Result<()> {
    let device = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    #[allow(unsafe_code)]
    // SAFETY: a `File` owns one open descriptor for life, and this one is never replaced.
    let device = unsafe { AsyncFd::register(device) }?;
    let mut event = [0; size_of::<libc::input_event>()];
    while !event.ends_with(&key_event(KEY_POWER, DOWN)) {
        device.async_io(Interest::READABLE, |mut device| device.read_exact(&mut event)).await?;
    }
    Ok(())
}

/// An event without the time that it starts with.
fn key_event(key: u16, value: i32) -> Vec<u8> {
    [&EV_KEY.to_ne_bytes()[..], &key.to_ne_bytes(), &value.to_ne_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tokio::time::timeout;

    use super::*;

    const POWER_ONLY: &str = "10000000000000 0\n";
    const SLEEP_ONLY: &str = "4000 0 0\n";

    /// A pipe stands in for the device. It stays open for as long as the result is kept.
    fn plug(root: &Path, name: &str, keys: &str) -> File {
        let capabilities = root.join("sys/class/input").join(name).join("device/capabilities");
        fs::create_dir_all(&capabilities).unwrap();
        fs::write(capabilities.join("key"), keys).unwrap();
        let device = root.join("dev/input").join(name);
        fs::create_dir_all(device.parent().unwrap()).unwrap();
        nix::unistd::mkfifo(&device, nix::sys::stat::Mode::S_IRWXU).unwrap();
        File::options().read(true).write(true).open(device).unwrap()
    }

    fn send(mut device: &File, key: u8, value: u8) {
        device.write_all(&[&[0; 16][..], &[1, 0, key, 0, value, 0, 0, 0]].concat()).unwrap();
    }

    #[tokio::test]
    async fn only_a_press_of_the_power_key_counts_even_on_a_late_device() {
        let root = tempfile::tempdir().unwrap();
        let mut waiting = std::pin::pin!(pressed(root.path()));
        assert!(timeout(SCAN_INTERVAL / 10, &mut waiting).await.is_err());

        let (other, button) = (plug(root.path(), "event0", SLEEP_ONLY), plug(root.path(), "event1", POWER_ONLY));
        send(&other, 116, 1);
        send(&button, 116, 0);
        send(&button, 142, 1);
        assert!(timeout(SCAN_INTERVAL * 2, &mut waiting).await.is_err());

        send(&button, 116, 1);
        timeout(SCAN_INTERVAL * 60, waiting).await.unwrap().unwrap();
    }
}
