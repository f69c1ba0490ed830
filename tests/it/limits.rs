//! The agent may open as many files under systemd as under its own PID 1. `manual` holds the page of limits to the code.

use std::fs;

use crate::manual::figures::{Value, constant};
use crate::manual::page::root;

#[test]
fn the_unit_allows_as_many_files_as_pid_1() {
    let unit = root().join("mkosi/include/mkosi.extra/usr/lib/systemd/system/cairnd.service");
    let unit = fs::read_to_string(unit).unwrap();
    let allowed = unit.lines().find_map(|line| line.strip_prefix("LimitNOFILE=")).expect(&unit);
    assert_eq!(Value::Number(allowed.parse().unwrap()), constant(&root().join("src/cairnd/init/mod.rs"), "OPEN_FILES"));
}
