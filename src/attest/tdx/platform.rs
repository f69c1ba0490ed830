//! What a PCK certificate says about its platform.

use x509_parser::asn1_rs::Any;
use x509_parser::prelude::X509Certificate;

use crate::pki::{der_value, der_values, extension};
use crate::{Bytes, Refusal, refusal};

/// Intel's extension, and the start of the OID of each of its fields.
const SGX: &str = "1.2.840.113741.1.13.1";

pub(crate) struct Platform {
    /// Names the platform in all its certificates.
    pub ppid: Bytes<16>,
    /// The kind of platform, by which collateral is published.
    pub fmspc: Bytes<6>,
    pub pce_id: Bytes<2>,
    pub pce_svn: u16,
    pub components: [u8; 16],
}

impl Platform {
    pub fn of(pck: &X509Certificate) -> Result<Self, Refusal> {
        Self::read(pck).ok_or_else(|| refusal!(MalformedEvidence, "the PCK certificate does not describe a platform"))
    }

    fn read(pck: &X509Certificate) -> Option<Self> {
        let fields = der_value(extension(pck, SGX)?)?;
        let tcb = field(&fields, "2")?;
        let mut components = [0; 16];
        for (number, svn) in (1..).zip(&mut components) {
            *svn = field(&tcb, &format!("2.{number}"))?.as_u8().ok()?;
        }
        Some(Self {
            ppid: Bytes(field(&fields, "1")?.data.try_into().ok()?),
            fmspc: Bytes(field(&fields, "4")?.data.try_into().ok()?),
            pce_id: Bytes(field(&fields, "3")?.data.try_into().ok()?),
            pce_svn: field(&tcb, "2.17")?.as_u16().ok()?,
            components,
        })
    }
}

/// Looks in a sequence of pairs, each an OID and a value.
fn field<'a>(pairs: &Any<'a>, arc: &str) -> Option<Any<'a>> {
    let wanted = format!("{SGX}.{arc}");
    der_values(pairs.data)?.into_iter().find_map(|pair| {
        let [oid, value] = <[_; 2]>::try_from(der_values(pair.data)?).ok()?;
        (oid.as_oid().ok()?.to_id_string() == wanted).then_some(value)
    })
}
