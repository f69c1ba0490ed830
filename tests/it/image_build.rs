//! `cairn image build` refuses a wrong agent before it fetches or writes anything.

use std::process::Command;

#[test]
fn a_wrong_agent_is_bad_input() {
    let cases = [("/bin/sh", "not statically linked"), ("Cargo.toml", "not an x86-64"), ("missing", "cannot read")];
    for (agent, cause) in cases {
        let scratch = tempfile::tempdir().unwrap();
        let mut cairn = Command::new(env!("CARGO_BIN_EXE_cairn"));
        // With no PATH, a build that went ahead could not start a download.
        cairn.env("PATH", "").env("CAIRN_CACHE", scratch.path().join("cache"));
        cairn.args(["image", "build", "--agent", agent, "--output"]).arg(scratch.path().join("image"));
        let output = cairn.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{said}");
        assert!(said.contains(cause) && said.contains("make dist"), "{said}");
        assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    }
}
