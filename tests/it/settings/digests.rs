//! From a tag to its digest, against a real registry. Each test's host has loopback and nothing else.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, mpsc};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use cairn_cloud::image_registry;
use cairn_model::{ClusterFile, Digest, ImageName};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};

use super::file;
use super::image_server::{ADDRESS, ImageServer};
use crate::support::netns::Host;

const FRONT: &str = "127.0.0.1:5001";
const TRUST: &str = "ca_files = ['ca.pem']\n";
const PASSWORD: &str = "correct horse";
/// The password under bcrypt.
const HTPASSWD: &str = "puller:$2b$04$ssWWi7ixeqoUzY/3wdBQou5zVVSwj.Maq0uHLUW6nq0yLHRzzmxJO\n";

fn look_up(host: &Host, server: &ImageServer, image: &str, lines: &str) -> Result<Digest, String> {
    let mut settings = ClusterFile::parse(file(lines).as_bytes()).unwrap().settings;
    settings.load(|name| Ok(if name == "ca.pem" { server.ca.as_str() } else { PASSWORD }.into())).unwrap();
    host.block_on(image_registry::digest_of(&image.parse().unwrap(), &settings)).map_err(|error| format!("{error:#}"))
}

fn login(registry: &str) -> String {
    format!("{TRUST}registries.'{registry}' = {{ username = 'puller', password_file = 'secrets/a.password' }}")
}

/// A second server with the registry's certificate. It gives these replies in turn, and passes on each request.
#[expect(deprecated, reason = "ring is the one provider in this build")]
fn front(host: &Host, server: &ImageServer, replies: Vec<String>) -> mpsc::Receiver<String> {
    let chain = vec![CertificateDer::from_pem_file(server.path("tls.crt")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(server.path("tls.key")).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Arc::new(
        config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap(),
    );
    let (listener, (seen, requests)) = (host.enter(|| TcpListener::bind(FRONT).unwrap()), mpsc::channel());
    std::thread::spawn(move || {
        for reply in replies {
            let connection = rustls::ServerConnection::new(config.clone()).unwrap();
            let mut stream = rustls::StreamOwned::new(connection, listener.accept().unwrap().0);
            let head = BufReader::new(&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            seen.send(head.collect::<Vec<_>>().join("\n")).unwrap();
            stream.write_all(reply.as_bytes()).unwrap();
        }
    });
    requests
}

fn reply(head: &str, body: &str) -> String {
    format!("HTTP/1.1 {head}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

#[test]
fn a_tag_is_looked_up_over_tls_with_the_clusters_login_and_mirrors() {
    let (host, server) = (Host::unplugged(), ImageServer::new());
    let (digest, image) = (server.push("ours/manager", "v1", "one"), format!("{ADDRESS}/ours/manager:v1"));
    let _running =
        server.start(&host, json!({ "htpasswd": { "realm": "r", "path": server.write("users", HTPASSWD) } }));
    assert_eq!(look_up(&host, &server, &image, &login(ADDRESS)), Ok(digest));
    for (image, lines, cause) in [
        (image.as_str(), "", "invalid peer certificate"),
        (&image, TRUST, "wants a login"),
        (&image.replace("v1", "v2"), &login(ADDRESS), "404"),
    ] {
        let error = look_up(&host, &server, image, lines).unwrap_err();
        assert!(error.contains(cause) && !error.contains(PASSWORD), "{error}");
    }
    let mirrors = format!("\nregistries.'a.invalid'.mirrors = ['https://{ADDRESS}', 'https://{ADDRESS}/v2/ours']");
    assert_eq!(look_up(&host, &server, "a.invalid/manager:v1", &(login(ADDRESS) + &mirrors)), Ok(digest));
}

#[test]
fn a_redirect_and_a_token_are_followed_and_no_login_goes_along() {
    let (host, server) = (Host::unplugged(), ImageServer::new());
    let digest = server.push("manager", "v1", "one");
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let signer = rcgen::CertificateParams::default().self_signed(&key).unwrap();
    let (realm, bundle) = (format!("https://{FRONT}/token"), server.write("signer.pem", &signer.pem()));
    let auth = json!({ "token": { "realm": realm, "service": "s", "issuer": "i", "rootcertbundle": bundle } });
    let _running = server.start(&host, auth);

    let encode = |value: Value| BASE64_URL_SAFE_NO_PAD.encode(value.to_string());
    let header = encode(json!({ "typ": "JWT", "alg": "ES256", "x5c": [BASE64_STANDARD.encode(signer.der())] }));
    let access = json!([{ "type": "repository", "name": "manager", "actions": ["pull"] }]);
    let signed = format!("{header}.{}", encode(json!({ "iss": "i", "aud": "s", "exp": 1u64 << 33, "access": access })));
    let (random, key) = (SystemRandom::new(), key.serialize_der());
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key, &random).unwrap();
    let token = format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(key.sign(&random, signed.as_bytes()).unwrap()));

    let redirect =
        |scheme: &str| reply(&format!("307 Moved\r\nlocation: {scheme}://{ADDRESS}/v2/manager/manifests/v1"), "");
    let replies = vec![
        reply("401 Unauthorized\r\nwww-authenticate: Basic realm=\"r\"", ""),
        redirect("https"),
        reply("200 OK", &json!({ "token": token }).to_string()),
        redirect("http"),
        reply("200 OK", "<html>Sign in to this network</html>"),
    ];
    let requests = front(&host, &server, replies);
    let ask = || look_up(&host, &server, &format!("{FRONT}/manager:v1"), &login(FRONT));
    assert_eq!(ask(), Ok(digest));
    let seen: Vec<_> = requests.try_iter().collect();
    assert_eq!(seen.iter().map(|head| head.contains("authorization")).collect::<Vec<_>>(), [false, true, false]);
    assert!(seen[2].starts_with("GET /token?service=s&scope=repository%3Amanager%3Apull "), "{}", seen[2]);
    assert!(ask().unwrap_err().contains("without TLS"));
    assert!(ask().unwrap_err().contains("not an image's manifest"));
}

#[test]
fn an_images_name_is_read_as_containerd_reads_it() {
    let pinned = format!("localhost/a/b:v1.0@sha256:{}", Digest::of(""));
    for (written, full) in [
        ("manager", "docker.io/library/manager"),
        ("ours/manager:V1_a", "docker.io/ours/manager:V1_a"),
        ("a.test:5000/manager", "a.test:5000/manager"),
        (&pinned, &pinned),
    ] {
        assert_eq!(written.parse::<ImageName>().unwrap().to_string(), full);
    }
    for written in
        ["", "a.test/Manager", "a.test/a/../b", "a.test/a:", "a@sha256:12", "me:word@a.test/b", "https://a.test/b"]
    {
        assert!(written.parse::<ImageName>().is_err(), "{written}");
    }
}
