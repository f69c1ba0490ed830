//! What the verifier accepts and refuses, and the cause that it gives.

use std::fs;
use std::time::{Duration, SystemTime};

use cairn_attest::tpm::EndorsementKey;
use cairn_attest::{Binding, EndorsementCa, Evidence, Hello, Policy, Purpose, Verifier};
use cairn_channel::Attest;
use cairn_model::{AgentEvent, Assurance, Digest, MachineId, Role, SigningKey};

use super::fixture::{BINDING, Node, World, assert_refused};
use crate::support::tpm::{Boot, EkCa, Image, Swtpm, firmware_log, utf16};

fn replaced(boot: Boot, old: Vec<u8>, new: &[u8]) -> Boot {
    boot.into_iter().map(|(pcr, data)| (pcr, if data == old { new.to_vec() } else { data })).collect()
}

fn with(boot: Boot, pcr: u8, data: &[u8]) -> Boot {
    [vec![(pcr, data.to_vec())], boot].concat()
}

fn machine(node: &Node) -> MachineId {
    EndorsementKey::parse(&node.attester.hello().endorsement_key).unwrap().machine()
}

#[test]
fn a_verdict_reports_the_boot_the_configuration_and_the_identity() {
    let world = World::new();
    let node = world.node();
    let policy = world.ek_ca.policy(&[&Image::new("v0"), &world.image]);
    let verdict = node.verify(&policy).unwrap();
    assert_eq!((&verdict.image, verdict.ours, verdict.assurance), (&policy.images[1], true, Assurance::Tpm));
    assert_eq!((&verdict.configuration[..], verdict.identity), (world.configuration().as_slice(), None));
    assert_refused(verdict.pristine(&SigningKey::random().public()), "another owner key");

    let identity = world.identity(&node.key, Role::Worker);
    node.hardware.measure_identity(identity).unwrap();
    let verdict = node.verify(&policy).unwrap();
    assert_eq!((verdict.identity, verdict.pcrs[&15]), (Some(identity), AgentEvent::replay(&node.tpm.events())));
    assert_refused(verdict.pristine(&world.owner.public()), "not pristine");

    let node = node.reboot(&world.image.boot(), b"not TOML");
    assert_refused(node.verify(&policy).unwrap().pristine(&world.owner.public()), "configuration is not valid");
    node.hardware.measure_identity(identity).unwrap();
    assert_refused(node.verify(&policy), "but its key belongs to");
}

#[test]
fn each_change_to_the_boot_is_refused_by_name() {
    let world = World::new();
    let (image, other) = (&world.image, Image::new("v0"));
    let policy = world.ek_ca.policy(&[&other, image]);
    let changed = |part| replaced(image.boot(), image.part(part), b"changed");
    let mut node = world.node();
    for (boot, cause) in [
        (changed("uki"), "the UKI differs"),
        (changed("loader"), "the boot loader differs"),
        (changed("kernel"), "the kernel differs"),
        (changed("initrd"), "the initrd differs"),
        (changed("sections"), "the UKI's sections differ"),
        (replaced(image.boot(), image.part("loader"), &other.part("loader")), "the boot loader differs"),
        (replaced(image.boot(), utf16(Image::CMDLINE), &utf16("quiet")), "the kernel command line differs"),
        (with(image.boot(), 12, &utf16("quiet")), "the host added a command line or credentials (PCR 12)"),
        (with(image.boot(), 12, &utf16("quiet")), "the log shows \"quiet\""),
        (with(image.boot(), 8, b"commands"), "(PCR 8)"),
        (with(image.boot(), 13, b"extension"), "(PCR 13)"),
        (with(image.boot(), 2, b"driver"), "unknown driver or option ROM (PCR 2)"),
        (with(image.boot(), 4, b"shell"), "unknown application"),
        (with(image.boot(), 4, &image.part("kernel")), "once each and in order"),
    ] {
        node = node.reboot(&boot, &world.configuration());
        assert_refused(node.verify(&policy), cause);
    }
}

#[test]
fn a_changed_command_line_is_shown_beside_the_images() {
    let world = World::new();
    let booted = |cmdline: &str| replaced(world.image.boot(), utf16(Image::CMDLINE), &utf16(cmdline));
    let both =
        |cmdline: &str| format!("command line differs: the node booted with {cmdline:?}, not {:?}", Image::CMDLINE);
    let appended = format!("{} nokaslr", Image::CMDLINE);
    let mut node = world.node();
    for (boot, claimed, cause) in [
        (booted("quiet"), "quiet", both("quiet")),
        (booted("quiet"), "a lie", format!("booted with one with the digest {}", Digest::of(utf16("quiet")))),
        (replaced(booted("quiet"), world.image.part("uki"), b"rebuilt"), "quiet", both("quiet")),
        (with(booted("quiet"), 12, &utf16("quiet")), "", both("quiet")),
        (with(booted(&appended), 12, &utf16("nokaslr")), "", both(&appended)),
    ] {
        node = node.reboot(&boot, &world.configuration());
        assert_refused(
            node.verify_changed(&world.policy, |_| {}, |evidence| evidence.cmdline = claimed.into()),
            &cause,
        );
    }
}

#[test]
fn a_register_that_moved_after_boot_is_named_with_both_values() {
    let world = World::new();
    let mut node = world.node();
    let before = node.verify(&world.policy).unwrap().pcrs.clone();
    for index in [4, 9, 11, 12, 15] {
        node.swtpm.extend(&[(index, b"later".to_vec())]);
        let (cause, after) =
            (node.verify(&world.policy).unwrap_err().cause, before[&index].extended(Digest::of("later")));
        for words in [format!("PCR {index}: the register is {after}"), format!("gives {}", before[&index])] {
            assert!(cause.contains(&words) && cause.contains("extended after boot"), "{cause}");
        }
        node = node.reboot(&world.image.boot(), &world.configuration());
    }

    let boot = [world.image.boot(), vec![(11, b"enter-initrd".to_vec())]].concat();
    let node = node.reboot(&boot, &world.configuration());
    assert_refused(node.verify(&world.policy), "more than the image was measured");
    assert_refused(node.verify(&world.policy), &format!("event {} of the log (\"enter-initrd\")", boot.len()));
}

#[test]
fn a_listed_firmware_register_must_have_one_of_its_values() {
    let mut world = World::new();
    let node = world.node();
    let (value, other) = (node.verify(&world.policy).unwrap().pcrs[&0], Digest::of("other firmware"));
    world.policy.firmware.values.insert("pcr0".parse().unwrap(), vec![other]);
    let cause =
        format!("the firmware's code differs (PCR 0): the register is {value}, and the policy accepts [{other}]");
    assert_refused(node.verify(&world.policy), &cause);
    world.policy.firmware.values.insert("pcr0".parse().unwrap(), vec![other, value]);
    node.verify(&world.policy).unwrap();
}

#[test]
fn listed_firmware_and_a_boot_without_the_loader_pass() {
    let mut world = World::new();
    let mut boot = with(with(world.image.boot(), 2, b"option ROM"), 4, b"firmware menu");
    boot.retain(|(_, data)| *data != world.image.part("loader"));
    let node = world.node().reboot(&boot, &world.configuration());
    world.policy.firmware.pcr2 = vec![Digest::of("option ROM"), Digest::of("firmware menu")];
    assert_refused(node.verify(&world.policy), "(PCR 4)");
    world.policy.firmware.pcr4 = vec![Digest::of("firmware menu")];
    node.verify(&world.policy).unwrap();
}

#[test]
fn logs_and_values_must_match_what_the_tpm_signed() {
    let world = World::new();
    let node = world.node();
    let refused = |node: &Node, change: &dyn Fn(&mut Evidence), cause| {
        assert_refused(node.verify_changed(&world.policy, |_| {}, change), cause);
    };
    let pristine = node.verify(&world.policy).unwrap().pcrs[&15];
    node.hardware.measure_identity(world.identity(&node.key, Role::Worker)).unwrap();
    refused(&node, &|evidence| evidence.agent_log.truncate(1), "the agent's log does not explain PCR 15");
    refused(&node, &|evidence| drop(evidence.pcrs.insert(15, pristine.0.to_vec())), "not the ones that the TPM quoted");
    refused(&node, &|evidence| evidence.quote[90] ^= 1, "signature is not the attestation key's");

    let second = AgentEvent::Configuration(world.configuration()).encode();
    node.swtpm.extend(&[(15, second.clone())]);
    refused(&node, &|evidence| evidence.agent_log.push(second.clone()), "not one configuration followed by");

    let node = node.reboot(&with(world.image.boot(), 2, b"driver"), &world.configuration());
    refused(&node, &|evidence| evidence.firmware_log = firmware_log(&world.image.boot()), "does not explain PCR 2");
}

#[test]
fn evidence_holds_for_one_connection_purpose_and_pair_of_keys() {
    let world = World::new();
    let node = world.node();
    let begin = |key| Verifier::challenge(&world.policy, BINDING, key, &node.attester.hello(), SystemTime::now());
    for (binding, cause) in [
        (Binding { exporter: [2; 32], ..BINDING }, "made for another connection"),
        (Binding { purpose: Purpose::Join, ..BINDING }, "made for another purpose: join, not attest"),
    ] {
        let (verifier, challenge) = begin(node.key.public()).unwrap();
        assert_refused(
            verifier.verify(&node.attester.answer(binding, &challenge).unwrap()).map_err(cairn_attest::Refusal::from),
            cause,
        );
    }
    assert_refused(begin(SigningKey::random().public()).map(drop), "another TLS key");
    assert_refused(node.verify_changed(&world.policy, |hello| hello.wireguard_key[0] ^= 1, |_| {}), "other keys");
}

#[test]
fn an_endorsement_key_needs_a_pin_or_a_ca_of_the_policy() {
    let (mut world, stranger) = (World::new(), World::new());
    let (ours, foreign) = (world.node(), stranger.node());
    assert_refused(foreign.verify(&world.policy), &format!("unknown endorsement key {}", machine(&foreign)));
    assert_refused(ours.verify(&Policy::default()), "unknown endorsement key");

    let own_root = pem::parse(&stranger.policy.endorsement.cas[0].certificate).unwrap().into_contents();
    let with_root = |hello: &mut Hello| hello.certificates.push(own_root);
    assert_refused(foreign.verify_changed(&world.policy, with_root, |_| {}), "leads to no CA in the policy");
    let borrowed = |hello: &mut Hello| hello.certificates = ours.attester.hello().certificates;
    assert_refused(foreign.verify_changed(&world.policy, borrowed, |_| {}), "its certificate is for another key");
    ours.verify_changed(&world.policy, |hello| hello.certificates[0].extend([0; 40]), |_| {}).unwrap();

    let hours_ago = |hours: u64| {
        let then = SystemTime::now() - Duration::from_secs(hours * 3600);
        Verifier::challenge(&world.policy, BINDING, ours.key.public(), &ours.attester.hello(), then).map(drop)
    };
    hours_ago(1).unwrap();
    assert_refused(hours_ago(72), "not valid at this time");
    let renewing = Binding { purpose: Purpose::Renew, ..BINDING };
    Verifier::challenge(&world.policy, renewing, ours.key.public(), &ours.attester.hello(), SystemTime::UNIX_EPOCH)
        .unwrap();

    world.policy.endorsement.cas[0].ours = false;
    assert!(!ours.verify(&world.policy).unwrap().ours);
}

#[test]
fn a_certificate_must_say_that_it_is_a_tpms() {
    use rcgen::ExtendedKeyUsagePurpose::{Other, ServerAuth};

    let world = World::new();
    let node = world.node();
    let read = |name| fs::read_to_string(world.ek_ca.file(name)).unwrap();
    let ca_key = rcgen::KeyPair::from_pem(&read("signkey.pem")).unwrap();
    let ca = rcgen::Issuer::from_ca_cert_pem(&read("issuercert.pem"), ca_key).unwrap();
    let hello = node.attester.hello();
    let (_, real) = x509_parser::parse_x509_certificate(&hello.certificates[0]).unwrap();
    let key = rcgen::SubjectPublicKeyInfo::from_der(real.public_key().raw).unwrap();
    let verify = |usage: Option<_>, names: Option<&[u8]>| {
        let mut params = rcgen::CertificateParams::default();
        params.extended_key_usages.extend(usage);
        let extension = |der: &[u8]| rcgen::CustomExtension::from_oid_content(&[2, 5, 29, 17], der.to_vec());
        params.custom_extensions.extend(names.map(extension));
        let certificate = params.signed_by(&key, &ca).unwrap().der().to_vec();
        node.verify_changed(&world.policy, |hello| hello.certificates = vec![certificate], |_| {})
    };
    let tpm_names = real.get_extension_unique(&x509_parser::oid_registry::OID_X509_EXT_SUBJECT_ALT_NAME);
    let tpm_names = tpm_names.unwrap().unwrap().value;
    let mut no_manufacturer = tpm_names.to_vec();
    no_manufacturer[tpm_names.windows(5).position(|oid| oid == [0x67, 0x81, 5, 2, 1]).unwrap() + 4] = 9;

    verify(None, Some(tpm_names)).unwrap();
    verify(Some(Other(vec![2, 23, 133, 8, 1])), None).unwrap();
    for names in [None, Some(b"\x30\x06\x82\x04host".as_slice()), Some(&no_manufacturer)] {
        assert_refused(verify(None, names), "names no TPM manufacturer");
    }
    assert_refused(verify(Some(ServerAuth), Some(tpm_names)), "unknown endorsement key");
}

#[test]
fn a_tpm_without_a_certificate_can_be_pinned() {
    let mut world = World::new();
    let swtpm = Swtpm::manufacture(None);
    swtpm.play(&world.image.boot());
    let node = Node::on(swtpm, &world.configuration());
    assert_refused(node.verify(&world.policy), "it has no certificate");

    node.swtpm.tool(&["tpm2_createek", "-G", "rsa", "-c", "ek.ctx", "-f", "der", "-u", "ek.der"]);
    node.swtpm.tool(&["tpm2_flushcontext", "--transient-object"]);
    let pin = MachineId(Digest::of(fs::read(node.swtpm.folder().join("ek.der")).unwrap()).0);
    world.policy.endorsement.keys.push(pin);
    let verdict = node.verify(&world.policy).unwrap();
    assert_eq!((verdict.machine, verdict.ours), (pin, true));
}

#[test]
fn the_root_or_the_intermediate_of_swtpms_own_ca_may_be_in_the_policy() {
    let (ca, image) = (EkCa::unseeded(), Image::new("v1"));
    let node = Node::on(Swtpm::booted(&ca, &image), b"");
    let mut policy = ca.policy(&[&image]);
    node.verify(&policy).unwrap();

    let intermediate = pem::parse(&policy.endorsement.cas[0].certificate).unwrap().into_contents();
    let root = fs::read(ca.file("swtpm-localca-rootca-cert.pem")).unwrap();
    policy.endorsement.cas = vec![EndorsementCa::new(&root, true).unwrap()];
    assert_refused(node.verify(&policy), "leads to no CA in the policy");
    node.verify_changed(&policy, |hello| hello.certificates.push(intermediate), |_| {}).unwrap();
}

#[test]
fn an_attestation_key_must_be_restricted_and_in_the_endorsed_tpm() {
    let world = World::new();
    let (endorsed, other) = (world.node(), World::new().node());
    for (bit, name) in
        [(1, "fixedTPM"), (4, "fixedParent"), (5, "Origin"), (16, "restricted"), (17, "decrypt"), (18, "sign")]
    {
        let flip = |hello: &mut Hello| hello.attestation_key[7 - bit / 8] ^= 1 << (bit % 8);
        assert_refused(endorsed.verify_changed(&world.policy, flip, |_| {}), name);
    }

    let Hello { endorsement_key, certificates, .. } = endorsed.attester.hello();
    let mixed = Hello { endorsement_key, certificates, ..other.attester.hello() };
    let begin =
        |policy, hello| Verifier::challenge(policy, BINDING, other.key.public(), hello, SystemTime::now()).unwrap();
    let (verifier, challenge) = begin(&world.policy, &mixed);
    assert!(endorsed.attester.answer(BINDING, &challenge).is_err());
    assert!(other.attester.answer(BINDING, &challenge).is_err());

    // All that is left to the other TPM is a true quote with the answer to some other challenge.
    let (mut pinned, hello) = (Policy::default(), other.attester.hello());
    pinned.endorsement.keys.push(machine(&other));
    let evidence = other.attester.answer(BINDING, &begin(&pinned, &hello).1).unwrap();
    assert_refused(
        verifier.verify(&evidence).map_err(cairn_attest::Refusal::from),
        "the attestation key is not in the TPM with endorsement key",
    );
}
