//! A wrapped seed: a version byte, a random nonce, and AES-256-GCM under the key of one epoch.

use cairn_model::Secret;
use tonic::Status;
use zeroize::Zeroizing;

const VERSION: u8 = 1;

pub fn wrap(key: &Secret, seed: &[u8]) -> Result<Vec<u8>, Status> {
    Ok([vec![VERSION], key.encrypt([VERSION], seed)?].concat())
}

pub fn unwrap(key: &Secret, wrapped: &[u8]) -> Result<Zeroizing<Vec<u8>>, Status> {
    let damaged = || Status::invalid_argument("the wrapped seed is damaged, or is another cluster's");
    let (&version, rest) = wrapped.split_first().ok_or_else(damaged)?;
    if version > VERSION {
        let cause =
            format!("the wrapped seed has version {version}, and this release reads {VERSION}; upgrade the node");
        return Err(Status::failed_precondition(cause));
    }
    key.decrypt([version], rest).ok_or_else(damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Made with Python's `cryptography`, from the layout in `docs/reference/formats.md`.
    #[test]
    fn a_seed_of_version_1_opens() {
        let wrapped = hex::decode("01000102030405060708090a0b6be48c14064bb2b6bbdf0d37036922108386740f").unwrap();
        assert_eq!(*unwrap(&Secret::try_from([7; 32].as_slice()).unwrap(), &wrapped).unwrap(), b"seed");
    }

    #[test]
    fn a_seed_opens_only_whole_and_under_its_key() {
        let key = Secret::random();
        let wrapped = wrap(&key, b"seed").unwrap();
        assert_eq!(*unwrap(&key, &wrapped).unwrap(), b"seed");
        assert_ne!(wrap(&key, b"seed").unwrap(), wrapped);
        assert!(unwrap(&Secret::random(), &wrapped).is_err());
        for index in 0..wrapped.len() {
            let mut changed = wrapped.clone();
            changed[index] ^= 1;
            assert!(unwrap(&key, &changed).is_err() && unwrap(&key, &wrapped[..index]).is_err(), "{index}");
        }
        assert!(unwrap(&key, &[2]).unwrap_err().message().contains("version 2"));
    }
}
