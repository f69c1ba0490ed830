//! What a watchdog's device is told. A file stands in for it.

use std::fs;

use cairn_host::watchdog::Watchdog;

#[test]
fn a_watchdog_is_fed_and_is_disarmed_unless_it_is_left_armed() {
    let folder = tempfile::tempdir().unwrap();
    let device = folder.path().join("watchdog");
    assert!(!Watchdog::arm(&device).unwrap().is_armed() && !device.exists());

    let written = |end: fn(Watchdog)| {
        fs::write(&device, "").unwrap();
        let mut watchdog = Watchdog::arm(&device).unwrap();
        watchdog.feed();
        end(watchdog);
        fs::read(&device).unwrap()
    };
    assert_eq!(written(drop), b"\0V");
    assert_eq!(written(Watchdog::leave_armed), b"\0");
}
