//! A resumed TLS session shows no certificate, and earns tickets for the next. So one handshake would vouch for a peer
//! for ever, unless the stored certificates' dates are looked at.

use rustls::pki_types::UnixTime;
use rustls::server::{NoServerSessionStorage, ProducesTickets};
use rustls::{ClientConfig, CommonState, HandshakeKind, ServerConfig};
use std::sync::Arc;

/// Whether the handshake rests on a certificate that has expired since it was verified. A raw key never does.
pub(super) fn has_outlived_certificate(connection: &CommonState, now: Option<UnixTime>) -> bool {
    let mut chain = connection.peer_certificates().into_iter().flatten();
    connection.handshake_kind() == Some(HandshakeKind::Resumed)
        && chain.any(|certificate| {
            not_after(certificate).is_some_and(|last| now.is_none_or(|now| now.as_secs() as i64 > last))
        })
}

pub(super) fn client_without(config: &ClientConfig) -> Arc<ClientConfig> {
    let mut config = config.clone();
    config.resumption = rustls::client::Resumption::disabled();
    Arc::new(config)
}

pub(super) fn server_without(config: &ServerConfig) -> Arc<ServerConfig> {
    let mut config = config.clone();
    (config.session_storage, config.ticketer) = (Arc::new(NoServerSessionStorage {}), Arc::new(NoTickets));
    Arc::new(config)
}

#[derive(Debug)]
struct NoTickets;

impl ProducesTickets for NoTickets {
    fn enabled(&self) -> bool {
        false
    }

    fn lifetime(&self) -> u32 {
        0
    }

    fn encrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn decrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }
}

/// The end of an X.509 certificate's validity, in seconds since 1970. See RFC 5280, section 4.1.
fn not_after(certificate: &[u8]) -> Option<i64> {
    const VERSION: u8 = 0xa0;
    const UTC_TIME: u8 = 0x17;
    let (_, outer) = elements(certificate).next()?;
    let (_, signed) = elements(outer).next()?;
    // The serial number, the algorithm and the issuer come before it.
    let (_, validity) = elements(signed).skip_while(|(tag, _)| *tag == VERSION).nth(3)?;
    let (tag, time) = elements(validity).nth(1)?;
    let mut pairs = time.chunks(2).map(|pair| str::from_utf8(pair).ok()?.parse::<u8>().ok().map(i64::from));
    let mut next = || pairs.next().flatten();
    let year = match next()? {
        year if tag == UTC_TIME => year + if year < 50 { 2000 } else { 1900 },
        century => century * 100 + next()?,
    };
    let days = days_since_1970(year, next()?, next()?);
    Some(((days * 24 + next()?) * 60 + next()?) * 60 + next()?)
}

/// The tag and the content of each DER element in a row, up to the first that is malformed.
fn elements(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[tag, first], rest) = bytes.split_first_chunk()?;
        let (len, rest) = match first {
            0..=0x7f => (first.into(), rest),
            0x81..=0x83 => {
                let (digits, rest) = rest.split_at_checked(usize::from(first & 3))?;
                (digits.iter().fold(0, |len, &digit| len << 8 | usize::from(digit)), rest)
            }
            _ => return None,
        };
        let content;
        (content, bytes) = rest.split_at_checked(len)?;
        Some((tag, content))
    })
}

fn days_since_1970(year: i64, month: i64, day: i64) -> i64 {
    // With years that begin in March, a leap day is the last of its year.
    let (year, month) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
    year * 365 + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 + day - 719_469
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn the_expiry_is_read_in_both_forms_and_damage_causes_no_panic() {
        let key = rcgen::KeyPair::generate().unwrap();
        for (year, month, day) in
            [(1999, 12, 31), (2000, 2, 29), (2049, 3, 1), (2050, 1, 1), (2100, 3, 1), (9999, 7, 9)]
        {
            let mut params = rcgen::CertificateParams::default();
            params.not_after = rcgen::date_time_ymd(year, month, day) + Duration::from_secs(45_296);
            let der = params.self_signed(&key).unwrap().der().to_vec();
            assert_eq!(not_after(&der), Some(params.not_after.unix_timestamp()));
            for at in 0..der.len() {
                assert_eq!(not_after(&der[..at]), None);
                for byte in [0, 0x80, 0x83, 0xff] {
                    not_after(&[&der[..at], &[byte], &der[at + 1..]].concat());
                }
            }
        }
    }
}
