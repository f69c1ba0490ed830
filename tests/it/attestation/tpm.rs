//! The node's use of its TPM, and agreement with tpm2-tools.

use std::fs;
use std::sync::atomic::Ordering;

use cairn_attest::tpm::{AttestationKey, Quote};
use cairn_attest::{Challenge, Verifier};
use cairn_channel::Attest;
use cairn_host::hardware::Hardware;
use cairn_host::tpm::RegisterMismatch;
use cairn_model::{AgentEvent, Digest, Role};
use sha2::{Digest as _, Sha384};

use super::bus::{Bus, QUOTE};
use super::fixture::{BINDING, World, assert_refused};
use crate::support::tpm::Swtpm;

fn reopen(swtpm: &Swtpm) -> anyhow::Result<Hardware> {
    swtpm.open_at(&swtpm.tcti())
}

fn assert_every_bank_holds(swtpm: &Swtpm, events: &[AgentEvent]) {
    let extend = |pcr: Vec<u8>, event: &AgentEvent| {
        Sha384::digest([&pcr, &Sha384::digest(event.encode())[..]].concat()).to_vec()
    };
    let expected = [AgentEvent::replay(events).0.to_vec(), events.iter().fold(vec![0; 48], extend)].concat();
    swtpm.tool(&["tpm2_pcrread", "sha256:15+sha384:15", "-o", "pcrs"]);
    assert_eq!(hex::encode(fs::read(swtpm.folder().join("pcrs")).unwrap()), hex::encode(expected));
}

#[test]
fn each_event_extends_every_bank_once_and_cannot_be_replaced() {
    let world = World::new();
    let node = world.node();
    let identity = world.identity(&node.key, Role::Worker);
    for _ in 0..2 {
        assert_eq!(node.hardware.measure_identity(identity).unwrap().identity(), identity);
        node.hardware.measure_configuration(&world.configuration()).unwrap();
    }
    node.hardware.measure_configuration(b"other").unwrap_err();
    node.hardware.measure_identity(world.identity(&node.key, Role::ControlPlane)).unwrap_err();
    let events = [AgentEvent::Configuration(world.configuration()), AgentEvent::Identity(identity)];
    assert_eq!(node.tpm.events(), events);
    assert_every_bank_holds(&node.swtpm, &events);
}

#[test]
fn a_restarted_agent_resumes_finishes_the_extend_or_must_reboot() {
    let world = World::new();
    let node = world.node();
    let identity = world.identity(&node.key, Role::Worker);
    node.hardware.measure_identity(identity).unwrap();
    let (events, log_file) = (node.tpm.events(), node.swtpm.run_dir().join("agent-events"));
    let log = fs::read(&log_file).unwrap();

    // A crash after the extend.
    assert_eq!(reopen(&node.swtpm).unwrap().events(), events);
    assert_every_bank_holds(&node.swtpm, &events);

    // A crash between writing the event down and extending it.
    let node = node.reboot(&world.image.boot(), &world.configuration());
    fs::write(&log_file, &log).unwrap();
    assert_eq!(reopen(&node.swtpm).unwrap().events(), events);
    assert_every_bank_holds(&node.swtpm, &events);

    let must_reboot = || reopen(&node.swtpm).is_err_and(|error| error.is::<RegisterMismatch>());
    for lost in ["", "damaged"] {
        fs::write(&log_file, lost).unwrap();
        assert!(must_reboot());
    }
    fs::write(&log_file, &log).unwrap();
    node.swtpm.tool(&["tpm2_pcrextend", &format!("15:sha384={}", "1".repeat(96))]);
    assert!(must_reboot());

    node.swtpm.power_cycle(&world.image.boot());
    node.swtpm.open().measure_identity(identity).unwrap_err();
    assert_every_bank_holds(&node.swtpm, &[]);
}

#[test]
fn an_event_that_cannot_be_written_down_is_not_extended() {
    let world = World::new();
    let node = world.node();
    fs::remove_dir_all(node.swtpm.run_dir()).unwrap();
    fs::write(node.swtpm.run_dir(), "not a folder").unwrap();
    node.hardware.measure_identity(world.identity(&node.key, Role::Worker)).unwrap_err();
    assert_every_bank_holds(&node.swtpm, &[AgentEvent::Configuration(world.configuration())]);
}

#[test]
fn a_thousand_quotes_and_failed_activations_leak_no_handle() {
    let world = World::new();
    let node = world.node();
    for n in 0..1000u32 {
        node.tpm.quote(Digest::of(n.to_be_bytes())).unwrap();
    }
    let (hello, now) = (node.attester.hello(), std::time::SystemTime::now());
    let (_, challenge) = Verifier::challenge(&world.policy, BINDING, node.key.public(), &hello, now).unwrap();
    for broken in [
        Challenge { credential: vec![0; 68], ..challenge.clone() },
        Challenge { seed: vec![1; 256], ..challenge.clone() },
        Challenge { seed: vec![1; 9000], ..challenge },
        Challenge::default(),
    ] {
        node.attester.answer(BINDING, &broken).unwrap_err();
        node.verify(&world.policy).unwrap();
    }
    for kind in ["handles-transient", "handles-loaded-session", "handles-saved-session"] {
        assert_eq!(node.swtpm.tool(&["tpm2_getcap", kind]), "");
    }
}

#[test]
fn power_cuts_cause_no_lockout() {
    let world = World::new();
    let mut node = world.node();
    for _ in 0..24 {
        node.verify(&world.policy).unwrap();
        node = node.reboot(&world.image.boot(), &world.configuration());
    }
    assert!(node.swtpm.tool(&["tpm2_getcap", "properties-variable"]).contains("TPM2_PT_LOCKOUT_COUNTER: 0x0\n"));
}

#[test]
fn a_pcr_that_moves_before_the_quote_is_read_again_a_few_times() {
    let node = World::new().node();
    let bus = Bus::to(&node.swtpm, QUOTE);
    let (tpm, moves) = (&bus.tpm, &bus.moves);
    moves.store(2, Ordering::SeqCst);
    let quoted = tpm.quote(Digest::ZERO).unwrap();
    assert_ne!(quoted.pcrs[&10], Digest::ZERO);
    assert_eq!(quoted.pcrs, node.tpm.quote(Digest::ZERO).unwrap().pcrs);

    moves.store(100, Ordering::SeqCst);
    assert!(tpm.quote(Digest::ZERO).is_err_and(|error| format!("{error:#}").contains("the PCRs changed")));
}

#[test]
fn tpm2_checkquote_accepts_our_quote() {
    let node = World::new().node();
    let (value, key) = (Digest::of("value"), &node.tpm.public_keys().attestation_key);
    let quoted = node.tpm.quote(value).unwrap();
    let write = |name, bytes: &[u8]| fs::write(node.swtpm.folder().join(name), bytes).unwrap();
    write("key", &[&u16::try_from(key.len()).unwrap().to_be_bytes(), key.as_slice()].concat());
    write("attest", &quoted.attest);
    write("signature", &quoted.signature);
    let check = |value: Digest| {
        let mut tool = std::process::Command::new("tpm2_checkquote");
        tool.args(["-u", "key", "-m", "attest", "-s", "signature", "-g", "sha256", "-q", &value.to_string()]);
        tool.current_dir(node.swtpm.folder()).output().unwrap().status.success()
    };
    assert!(check(value) && !check(Digest::ZERO));
}

#[test]
fn we_accept_the_quotes_of_tpm2_quote_and_no_other_statement() {
    let node = World::new().node();
    let read = |name| fs::read(node.swtpm.folder().join(name)).unwrap();
    let run = |line: &str| {
        node.swtpm.tool(&line.split(' ').collect::<Vec<_>>());
        node.swtpm.tool(&["tpm2_flushcontext", "--transient-object"]);
    };
    let pcrs = node.tpm.quote(Digest::ZERO).unwrap().pcrs;
    let claimed = pcrs.iter().map(|(index, value)| (u32::from(*index), value.0.to_vec())).collect();
    for algorithm in ["rsa -s rsassa", "ecc -s ecdsa"] {
        run(&format!("tpm2_createak -C 0x81010001 -c ak.ctx -u ak.pub -g sha256 -G {algorithm}"));
        let key = AttestationKey::parse(&read("ak.pub")[2..]).unwrap();
        let verify = || Quote::verify(&key, &read("attest"), &read("signature")).map(drop);

        run("tpm2_quote -c ak.ctx -l sha256:4,9,15 -q c0ffee -m attest -s signature");
        let (attest, signature) = (read("attest"), read("signature"));
        let quote = Quote::verify(&key, &attest, &signature).unwrap();
        assert_eq!(quote.value(), [0xc0, 0xff, 0xee]);
        assert_eq!(quote.pcrs(&claimed).unwrap(), [4, 9, 15].map(|index| (index, pcrs[&index])).into());
        assert_refused(Quote::verify(&key, &attest[1..], &signature).map(drop), "signature");

        run("tpm2_quote -c ak.ctx -l sha384:15 -m attest -s signature");
        assert_refused(verify(), "the SHA-256 bank alone");

        // A restricted key signs any bytes that do not start as the TPM's own statements do.
        fs::write(node.swtpm.folder().join("attest"), [&[0], &attest[1..]].concat()).unwrap();
        run("tpm2_sign -c ak.ctx -g sha256 -o signature attest");
        assert_refused(verify(), "not a quote that a TPM wrote");
    }
}
