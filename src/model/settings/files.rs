//! The files that the settings name. The owner's machine reads them, and they travel in the specification.

use std::collections::BTreeMap;
use std::fmt;

use zeroize::{Zeroize, Zeroizing};

use super::{OIDC_CA_FILE, Settings, manifests};
use crate::{Invalid, der, text};

const MAX_PASSWORD_BYTES: usize = 8 << 10;

/// Their content by name: certificates as PEM, passwords as they are, and a file of manifests as a JSON list.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Files(pub BTreeMap<String, String>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Certificates,
    Password,
    Manifests,
}

impl Files {
    /// With the largest policy this fits an Init and a join bundle, and by itself one value in etcd.
    pub const MAX_BYTES: usize = 512 << 10;

    /// Checked settings have every file that they name.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }
}

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        self.0.values_mut().for_each(Zeroize::zeroize);
    }
}

impl Settings {
    /// Takes in every file that is named. No error quotes one.
    pub fn load(&mut self, read: impl Fn(&str) -> Result<Vec<u8>, Invalid>) -> Result<(), Invalid> {
        let mut files = Files::default();
        for (kind, name) in self.named_files() {
            let bytes = Zeroizing::new(read(name)?);
            let decoded = || text::decode(&bytes).map(Zeroizing::new);
            let content = match kind {
                Kind::Certificates => certificates(&bytes),
                Kind::Password => decoded().map(|text| text.trim_end_matches('\n').to_owned()),
                Kind::Manifests => decoded().and_then(|text| manifests::to_json(&text)),
            };
            files.0.insert(name.to_owned(), content.map_err(|cause| Invalid(format!("{name}: {cause}")))?);
        }
        self.files = files;
        self.check_files()
    }

    pub(crate) fn check_files(&self) -> Result<(), Invalid> {
        let (named, files) = (self.named_files(), &self.files.0);
        let size: usize = files.values().map(String::len).sum();
        if size > Files::MAX_BYTES {
            return Err(Invalid(format!(
                "the files that [settings] names come to {} KiB, and the limit is {}; apply large manifests with kubectl",
                size.div_ceil(1 << 10),
                Files::MAX_BYTES >> 10
            )));
        }
        if files.keys().any(|file| named.iter().all(|(_, name)| *name != file.as_str())) {
            return Err(Invalid("a file came that [settings] does not name".into()));
        }
        for (kind, name) in named {
            let content = self.files.get(name);
            let checked = match kind {
                Kind::Certificates if der::blocks(content.as_bytes()).is_empty() => {
                    Err(Invalid("its certificates did not come as PEM".into()))
                }
                Kind::Certificates => certificates(content.as_bytes()).map(drop),
                Kind::Password if (1..=MAX_PASSWORD_BYTES).contains(&content.len()) => Ok(()),
                Kind::Password => Err(Invalid(format!("a password has 1 to {MAX_PASSWORD_BYTES} bytes"))),
                Kind::Manifests => manifests::objects(content).map(drop),
            };
            checked.map_err(|cause| Invalid(format!("{name}: {cause}")))?;
        }
        Ok(())
    }

    /// A name is not shown, since a password may have been pasted in its place.
    pub(super) fn check_file_names(&self) -> Result<(), Invalid> {
        let mut kinds = BTreeMap::new();
        for (kind, name) in self.named_files() {
            let is_part = |part: &str| !["", ".."].contains(&part) && !part.contains('\0');
            // So that it stays out of version control, and no key of the owner's can go to the nodes in its place.
            if kind == Kind::Password && !(name.starts_with("secrets/") && name.ends_with(".password")) {
                return Err(Invalid("settings: write each password_file as secrets/NAME.password".into()));
            }
            if !name.trim_end_matches('/').split('/').all(is_part) {
                return Err(Invalid(
                    "settings: name each file by its path within the workspace, such as ca.pem".into(),
                ));
            }
            if kinds.insert(name, kind).is_some_and(|other| other != kind) {
                return Err(Invalid(format!("settings: {name} is named for two different purposes")));
            }
        }
        Ok(())
    }

    fn named_files(&self) -> Vec<(Kind, &str)> {
        let authorities = self.ca_files.iter().chain(self.api_server_args.get(OIDC_CA_FILE));
        let logins = self.registries.values().map(|registry| &registry.password_file);
        let passwords = logins.chain(self.proxy.iter().map(|proxy| &proxy.password_file)).flatten();
        let mut named: Vec<_> = authorities.map(|name| (Kind::Certificates, name.as_str())).collect();
        named.extend(passwords.map(|name| (Kind::Password, name.as_str())));
        named.extend(self.manifests.iter().map(|name| (Kind::Manifests, name.as_str())));
        named
    }
}

/// As PEM, without whatever is around them.
fn certificates(bytes: &[u8]) -> Result<String, Invalid> {
    if der::is_cut_short(bytes) {
        return Err(Invalid("a certificate in it is cut short or damaged; copy the whole file again".into()));
    }
    let found = der::certificates(bytes).unwrap_or_default();
    let has_other = der::blocks(bytes).iter().any(|block| block.tag() != der::CERTIFICATE);
    if found.is_empty() || has_other || found.iter().any(|one| x509_parser::parse_x509_certificate(one).is_err()) {
        return Err(Invalid("give certificates as PEM or DER, and no key with them".into()));
    }
    Ok(found.into_iter().map(|one| pem::encode(&pem::Pem::new(der::CERTIFICATE, one))).collect())
}
