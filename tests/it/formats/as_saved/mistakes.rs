//! Misspelt keys, forms that no editor or cloud produces, and ranges that collide.

use super::{CLUSTER, Desk, HARDWARE, NODE, POLICY, base64_lines, encodings, filled, gzip};
use crate::cli::{assert_bad_input, json};

#[test]
fn a_misspelt_key_gets_its_file_its_line_and_a_suggestion() {
    let desk = Desk::new();
    for (sample, right, wrong) in [
        (CLUSTER, "endpoint", "endpiont"),
        (CLUSTER, "ranges", "range"),
        (CLUSTER, "services", "servcies"),
        (CLUSTER, "region", "Region"),
        (CLUSTER, "max", "mxa"),
        (CLUSTER, "host_ports", "host-ports"),
        (CLUSTER, "mirrors", "mirror"),
        (CLUSTER, "vm.max_map_count", "vm.max_map_cuont"),
        (CLUSTER, "max-pods", "max-pod"),
        (CLUSTER, "taints", "tains"),
        (CLUSTER, "tpm", "TPM"),
        (POLICY, "version", "verison"),
        (POLICY, "automatic", "automatc"),
        (POLICY, "pcr11", "pcr_11"),
        (POLICY, "microcode", "microcod"),
        (HARDWARE, "allow_debug", "debug"),
        (NODE, "owner_key", "ownerKey"),
        (NODE, "endpoints", "endpoint"),
        (NODE, "gateway", "gatway"),
    ] {
        let line = sample.lines().position(|line| line.contains(right)).unwrap() + 1;
        let text = filled(sample).replacen(right, wrong, 1);
        for form in [encodings(&text).remove(1), text.into_bytes()] {
            let output = desk.check(form);
            assert_bad_input(output.clone(), &format!("saved.toml: line {line}: "));
            assert_bad_input(output, &format!("did you mean `{right}`?"));
        }
    }
}

#[test]
fn other_slips_get_their_line_and_what_to_write() {
    let desk = Desk::workspace();
    for (right, wrong, line, advice) in [
        ("unlock", "colour", 4, "expected one of `name`"),
        ("\"demo\"", "\u{201c}demo\u{201d}", 2, "curly quotes"),
        ("unlock = ", "unlock\u{a0}= ", 4, "U+00A0"),
        ("[ranges]", "\u{200b}[ranges]", 5, "U+200B"),
        ("\"200\"", "200", 26, "put the value in quotes"),
    ] {
        let output = desk.check(filled(CLUSTER).replace(right, wrong));
        assert_bad_input(output.clone(), &format!("line {line}: "));
        assert_bad_input(output, advice);
    }
    desk.write("workspace.toml", desk.read("workspace.toml").replace("cluster_id", "clusterid"));
    assert_bad_input(desk.run("config node"), "line 4: unknown field `clusterid`; did you mean `cluster_id`?");
}

#[test]
fn text_in_another_encoding_is_refused_with_the_one_to_use() {
    let (desk, text) = (Desk::new(), filled(CLUSTER));
    let latin1 = text.chars().map(|c| c as u8).collect();
    let unmarked = |order: fn(u16) -> [u8; 2]| filled(POLICY).encode_utf16().flat_map(order).collect::<Vec<_>>();
    for form in [latin1, unmarked(u16::to_le_bytes), unmarked(u16::to_be_bytes)] {
        assert_bad_input(desk.check(form), "save it as UTF-8");
    }
}

#[test]
fn a_configuration_that_is_wrapped_twice_is_refused_here_and_on_a_node() {
    let (desk, file) = (Desk::new(), encodings(&filled(NODE)).remove(1));
    let base64 = |bytes: &[u8]| base64_lines(bytes).into_bytes();
    std::fs::create_dir_all(desk.0.path().join("etc/cairn")).unwrap();
    for form in [base64(&base64(&gzip(&file))), base64(&base64(&file)), gzip(&gzip(&file)), gzip(&base64(&file))] {
        assert_bad_input(desk.check(&form), "still in base64 or gzip");
        desk.write("etc/cairn/node.toml", form);
        let error = format!("{:#}", cairn_cloud::configuration(desk.0.path()).unwrap_err());
        assert!(error.contains("still in base64 or gzip"), "{error}");
    }
    // Only a node unwraps its file.
    assert_bad_input(desk.check(gzip(filled(POLICY).as_bytes())), "save it as UTF-8");
}

#[test]
fn ranges_that_collide_are_named_before_a_node_is_called() {
    let desk = Desk::workspace();
    for (right, wrong, cause) in [
        ("10.97.0.0/16", "10.33.0.0/16", "the service range 10.33.0.0/16 overlaps the pod range 10.32.0.0/11"),
        ("192.0.2.1", "10.64.0.9:443", "the mesh range 10.64.0.0/16 overlaps the endpoint 10.64.0.9"),
        ("192.0.2.1", "::ffff:10.97.0.9", "the service range 10.97.0.0/16 overlaps the endpoint 10.97.0.9"),
    ] {
        assert_bad_input(desk.check(filled(CLUSTER).replace(right, wrong)), cause);
    }
    for (flags, cause) in [
        ("--address 10.0.0.5/8", "overlaps the node's network 10.0.0.0/8"),
        ("--address 192.0.2.2/24 --gateway 10.64.0.1", "overlaps the gateway 10.64.0.1"),
        ("--address 192.0.2.2/24 --dns 10.96.0.2", "overlaps the name server 10.96.0.2"),
        ("--ntp 10.32.0.1", "overlaps the NTP server 10.32.0.1"),
        ("--join 10.40.0.1:9000", "overlaps the control plane 10.40.0.1"),
    ] {
        assert_bad_input(desk.run(&format!("config node --output node.toml {flags}")), cause);
        assert!(!desk.0.path().join("node.toml").exists());
    }

    json(desk.run("config node --output node.toml --address 10.0.0.5/16"));
    assert_bad_input(desk.check(desk.read("node.toml").replace("/16", "/8")), "overlaps the node's network");
    // Another owner's node is not held to this workspace's ranges.
    desk.understood(filled(NODE).replace("192.0.2.2/24", "10.0.0.5/8"));

    // The node is on this machine's loopback, so that a broken check calls nobody else.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    desk.write("policy.toml", filled(POLICY));
    desk.write("cluster.toml", filled(CLUSTER).replace("192.0.2.1", "10.64.0.9"));
    let init = format!("init {} --wait 0", listener.local_addr().unwrap());
    assert_bad_input(desk.run(&init), "overlaps the endpoint 10.64.0.9");
}
