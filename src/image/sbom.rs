//! An image's bill of materials, in CycloneDX 1.6. It has no date or serial number, so it is reproducible too.

use std::collections::BTreeMap;

use cairn_model::{Components, Digest};
use serde_json::{Value, json};

use crate::go::Module;
use crate::pins::Pin;
use crate::programs::KUBERNETES;

/// The packages of the compiler's root whose code ends up in the agent: glibc, libgcc and Mbed TLS.
const STATIC_LIBRARIES: [&str; 3] = ["libc6-dev", "libgcc-", "libmbedtls-dev"];

/// The components, by their `bom-ref`.
#[derive(Default)]
pub struct Sbom(BTreeMap<String, Value>);

impl Sbom {
    /// `part` says where in the image it is.
    pub fn package(&mut self, part: &str, pin: &Pin) {
        let Pin { name, path, .. } = pin;
        let version = pin.version.replace('+', "%2B");
        let purl = match pin.set.as_str() {
            "crate" => format!("pkg:cargo/{name}@{version}"),
            "rust" | "source" => format!("pkg:generic/{name}@{version}"),
            _ => {
                let architecture = if path.ends_with("_all.deb") { "all" } else { "amd64" };
                // Advisories name the source package.
                let source = path.rsplit('/').nth(1).unwrap_or(name);
                format!("pkg:deb/debian/{name}@{version}?arch={architecture}&distro=debian-13&upstream={source}")
            }
        };
        let fields = json!({ "version": pin.version, "purl": purl });
        self.add(part, "library", name, pin.sha256.parse().ok(), fields);
    }

    /// `inputs` is the agent's own record of what it was built from.
    pub fn agent(&mut self, digest: Digest, inputs: &[Pin]) {
        self.add("agent", "application", "cairnd", Some(digest), json!({}));
        let is_linked = |pin: &&Pin| match pin.set.as_str() {
            "compiler" => pin.name.ends_with("-dev") && STATIC_LIBRARIES.iter().any(|name| pin.name.starts_with(name)),
            set => ["crate", "rust", "source"].contains(&set),
        };
        inputs.iter().filter(is_linked).for_each(|pin| self.package("agent", pin));
    }

    pub fn kubernetes(&mut self, Components { version, components }: &Components) {
        for (name, digest) in components {
            let is_upstreams = KUBERNETES.contains(&name.as_str());
            let fields = if is_upstreams { go_fields("k8s.io/kubernetes", version) } else { json!({}) };
            self.add("kubernetes", "application", name, Some(*digest), fields);
        }
    }

    /// What one part's programs link. The compiler's packages have Go's standard library.
    pub fn go(&mut self, part: &str, modules: &[Module], compiler: &[Pin]) {
        for Module { path, version, sum } in modules {
            let mut fields = go_fields(path, version);
            // It is a hash of a list of files, which CycloneDX has no name for.
            fields["description"] = json!(format!("go.sum has {sum}"));
            self.add(part, "library", path, None, fields);
        }
        compiler.iter().for_each(|pin| self.package(part, pin));
    }

    pub fn extra(&mut self, kind: &str, name: &str, digest: Option<Digest>) {
        self.add("extra", kind, name, digest, json!({}));
    }

    fn add(&mut self, part: &str, kind: &str, name: &str, digest: Option<Digest>, mut fields: Value) {
        let version = fields["version"].as_str().map(|version| format!("@{version}")).unwrap_or_default();
        let reference = format!("{part}:{kind}:{name}{version}");
        fields["bom-ref"] = json!(reference);
        fields["type"] = json!(kind);
        fields["name"] = json!(name);
        fields["properties"] = json!([{ "name": "cairn:part", "value": part }]);
        if let Some(digest) = digest {
            fields["hashes"] = hashes(digest);
        }
        self.0.insert(reference, fields);
    }

    /// The document for the image with this UKI.
    pub fn to_json(&self, uki: Digest, departures: &[String]) -> String {
        let locked = json!({ "name": "cairn:locked", "value": departures.is_empty().to_string() });
        let departures = departures.iter().map(|text| json!({ "name": "cairn:departure", "value": text }));
        let image = json!({
            "type": "operating-system",
            "name": "cairn",
            "version": env!("CARGO_PKG_VERSION"),
            "hashes": hashes(uki),
            "properties": Vec::from_iter([locked].into_iter().chain(departures)),
        });
        let document = json!({
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "version": 1,
            "metadata": { "component": image },
            "components": Vec::from_iter(self.0.values()),
        });
        format!("{document:#}\n")
    }
}

fn go_fields(path: &str, version: &str) -> Value {
    json!({ "version": version, "purl": format!("pkg:golang/{path}@{}", version.replace('+', "%2B")) })
}

fn hashes(digest: Digest) -> Value {
    json!([{ "alg": "SHA-256", "content": digest }])
}
