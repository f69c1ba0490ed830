//! What is written differently means the same, and what looks like syntax stays text.

use serde_json::Value;

use super::{CLUSTER, DIGEST, Desk, NODE, SAMPLES, encodings, filled, wrappings};
use crate::cli::{assert_bad_input, command, json};

#[test]
fn encodings_and_stray_spaces_change_nothing() {
    let desk = Desk::new();
    for text in SAMPLES.map(filled) {
        let expected = desk.understood(&text);
        let mut forms = encodings(&text);
        // A node's configuration is measured, so a running node's cannot be corrected.
        let spaces: &[&str] =
            if text == filled(NODE) { &[" \t", "\u{a0}", "\u{200b}\u{feff}\u{3000}"] } else { &[" \t"] };
        forms.push(text.replace("\"\n", "\u{a0}\u{200b}\"\n").into_bytes());
        for space in spaces {
            forms.push(text.replace('\n', &format!("{space}\n{space}")).into_bytes());
            forms.push(text.replace(" = ", &format!("{space}={space}")).into_bytes());
            forms.push(text.replace('"', &format!("{space}\"{space}")).into_bytes());
        }
        for form in forms {
            assert_eq!(desk.understood(&form), expected, "{:?}", String::from_utf8_lossy(&form));
        }
    }
}

#[test]
fn what_check_prints_means_the_same_again() {
    let desk = Desk::new();
    for text in SAMPLES.map(filled) {
        let expected = desk.understood(&text);
        let mut cairn = std::process::Command::new(env!("CARGO_BIN_EXE_cairn"));
        let printed = cairn.current_dir(desk.0.path()).args(["config", "check", "saved.toml"]).output().unwrap();
        assert_eq!(desk.understood(printed.stdout), expected);
    }
}

#[test]
fn a_digest_is_the_same_in_every_spelling() {
    let desk = Desk::new();
    let plain = "ab".repeat(32);
    let colons = ["AB"; 32].join(":");
    let forms = [plain.to_uppercase(), format!("0x{plain}"), format!("0X{colons}"), format!("sha256:{plain}"), colons];
    for sample in SAMPLES {
        let expected = desk.understood(filled(sample));
        for form in forms.iter().chain([&["ab"; 32].join(" ")]) {
            assert_eq!(desk.understood(sample.replace(DIGEST, form)), expected, "{form}");
        }
        assert_bad_input(desk.check(sample.replace(DIGEST, &plain[2..])), "64 hexadecimal digits");
    }
    for (number, form) in forms.iter().enumerate() {
        json(desk.run(&format!("new w{number} --endorsement-key {form}")));
        let policy = json(desk.run(&format!("config check w{number}/policy.toml")));
        assert_eq!(policy["endorsement"]["keys"][0], plain, "{form}");
    }
}

#[test]
fn an_endpoint_is_a_name_or_an_address_with_or_without_a_port() {
    let desk = Desk::workspace();
    for (written, meant) in [
        ("K8s.Example.org.", "k8s.example.org"),
        ("k8s.example.org:7443", "k8s.example.org:7443"),
        ("\u{a0}192.0.2.7", "192.0.2.7"),
        ("192.0.2.7:7443", "192.0.2.7:7443"),
        ("2001:DB8::7", "2001:db8::7"),
        ("[2001:db8:0::7]", "2001:db8::7"),
        ("[2001:db8::7]:7443", "[2001:db8::7]:7443"),
    ] {
        let [cluster, node] = [CLUSTER, NODE].map(|text| desk.understood(filled(text).replace("192.0.2.1", written)));
        assert_eq!(cluster["endpoint"], meant);
        assert_eq!(node["join"]["endpoints"][0], meant);
        assert_eq!(json(desk.run(&format!("config node --join {written}")))["join"]["endpoints"][0], meant);
    }
    let mut spaced = command(desk.0.path(), "config node --address");
    assert_eq!(json(spaced.arg(" 192.0.2.2/24 ").output().unwrap())["network"]["address"], "192.0.2.2/24");
}

#[test]
fn user_data_is_the_same_in_every_wrapping() {
    let (desk, text) = (Desk::new(), filled(NODE));
    let expected = desk.understood(&text);
    let utf16 = encodings(&text).remove(1);
    for form in [text.as_bytes(), utf16.as_slice()].into_iter().flat_map(wrappings) {
        assert_eq!(desk.understood(form), expected);
    }
    let long = format!("{text}{}", "#".repeat(16 << 10));
    for form in wrappings(long.as_bytes()) {
        assert_bad_input(desk.check(form), "16384 bytes");
    }
}

#[test]
fn the_agent_measures_the_file_inside_any_wrapping() {
    let desk = Desk::new();
    std::fs::create_dir_all(desk.0.path().join("etc/cairn")).unwrap();
    for file in encodings(&filled(NODE)) {
        for form in wrappings(&file) {
            desk.write("etc/cairn/node.toml", form);
            assert_eq!(cairn_cloud::configuration(desk.0.path()).unwrap().unwrap().1, file);
        }
    }
}

#[test]
fn secrets_survive_an_editor() {
    let desk = Desk::workspace();
    let expected = json(desk.run("secrets export"));
    let key = desk.read("secrets/owner.key");
    let names = ["workspace.toml", "secrets/owner.key", "secrets/master.secret", "secrets/measurement.salt"];
    for name in names {
        for form in encodings(&format!(" {} \n", desk.read(name))) {
            desk.write(name, form);
            assert_eq!(json(desk.run("secrets export")), expected, "{name}");
        }
    }
    desk.write("secrets/owner.key", pem::parse(key).unwrap().into_contents());
    assert_eq!(json(desk.run("secrets export")), expected);
}

#[test]
fn passwords_manifests_and_credentials_survive_an_editor() {
    use cairn_model::{Cloud, CloudCredential, ClusterFile};

    let login = "[settings.proxy]\nurl = 'http://a.test'\nusername = 'me'\npassword_file = 'secrets/a.password'";
    let text = format!("name = 'a'\nkubernetes.version = 'v1.37.3'\n[settings]\nmanifests = ['a.yaml']\n{login}");
    let manifest = "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: 'no'\n  labels: { a: '1e3', b: 'null' }\n";
    for (password, manifest) in encodings(" pass word \n").into_iter().zip(encodings(manifest)) {
        let mut settings = ClusterFile::parse(text.as_bytes()).unwrap().settings;
        settings.load(|name| Ok(if name == "a.yaml" { manifest.clone() } else { password.clone() })).unwrap();
        assert_eq!(settings.files.get("secrets/a.password"), " pass word ");
        let metadata = serde_json::json!({ "name": "no", "labels": { "a": "1e3", "b": "null" } });
        assert_eq!(settings.objects().unwrap()[0].body["metadata"], metadata);
    }
    for form in encodings("{\n\"appId\": \"a\",\n\"password\": \"b\",\n\"tenant\": \"c\"\n}\n") {
        assert_eq!(CloudCredential::parse(Cloud::Azure, &form).unwrap().secret.as_str(), "b");
    }
}

#[test]
fn a_name_or_a_label_stays_text_or_is_refused() {
    let desk = Desk::new();
    let labelled = |word: &str| filled(CLUSTER).replace(r#""pool" = "gpu""#, &format!("{word:?} = {word:?}"));
    for word in ["no", "null", "true", "1e3", "0x10", "007"] {
        json(desk.run(&format!("new {word}")));
        assert_eq!(json(desk.run(&format!("config check {word}/cluster.toml")))["name"], word);
        json(desk.run(&format!("--workspace {word} config node --name {word} --output {word}.toml")));
        assert_eq!(json(desk.run(&format!("config check {word}.toml")))["name"], word);
        assert_eq!(desk.understood(labelled(word))["settings"]["node_groups"][0]["labels"][word], Value::from(word));
    }
    for word in ["-x", "..", "a: b", "a,b=c", "$(id)", "a\nb"] {
        assert_bad_input(desk.check(labelled(word)), "letters, digits");
        assert_bad_input(desk.check(filled(CLUSTER).replace("\"demo\"", &format!("{word:?}"))), "not a cluster name");
        assert_bad_input(desk.check(filled(NODE).replace("\"web\"", &format!("{word:?}"))), "not a node name");
    }
}
