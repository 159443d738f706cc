//! Where to listen or to dial.

use crate::error::Error;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// Where to listen or to dial: a socket address, a `host:port` string or a `(host, port)` pair.
///
/// You rarely need to name this type. Calls take anything that converts into it, and report a malformed address
/// themselves.
///
/// An IPv6 host may have a scope, as in `"[fe80::1%2]:7700"` or `("fe80::1%eth0", 7700)`. On Windows the scope has to
/// be a number.
///
/// ```
/// use taskwire::Address;
///
/// assert_eq!(Address::from(("worker-3.example", 7700)), Address::from("worker-3.example:7700"));
/// assert!(Address::from("worker-3.example").port().is_err());
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(pub(crate) Form);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    Literal(SocketAddr),
    /// An IPv6 address whose scope is the name of an interface, which may come and go.
    Scoped(Ipv6Addr, String, u16),
    Name(String),
}

impl Address {
    /// The port, or [`Error::InvalidAddress`] if the address is malformed. It does not resolve a host name.
    pub fn port(&self) -> Result<u16, Error> {
        let name = match &self.0 {
            Form::Literal(address) => return Ok(address.port()),
            Form::Scoped(.., port) => return Ok(*port),
            Form::Name(name) => name,
        };
        let (host, port) = name.rsplit_once(':').ok_or_else(|| self.invalid("expected `host:port`"))?;
        if host.is_empty() || host.contains(|c: char| c.is_whitespace() || "/:[]".contains(c)) {
            return Err(self.invalid("expected a host name, an IPv4 address or an IPv6 address in brackets"));
        }
        port.parse().map_err(|_| self.invalid("the port is not a number up to 65535"))
    }

    pub(crate) fn invalid(&self, problem: &'static str) -> Error {
        Error::InvalidAddress { address: self.to_string(), problem: problem.into() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Literal(address) => address.fmt(f),
            Form::Scoped(ip, interface, port) => format!("[{ip}%{interface}]:{port}").fmt(f),
            Form::Name(name) => name.fmt(f),
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self(Form::Literal(address))
    }
}

macro_rules! from_ip_and_port {
    ($($ip:ty),*) => {$(
        impl From<($ip, u16)> for Address {
            fn from(parts: ($ip, u16)) -> Self {
                SocketAddr::from(parts).into()
            }
        }
    )*};
}

from_ip_and_port!(IpAddr, Ipv4Addr, Ipv6Addr, [u8; 4]);

impl From<(&str, u16)> for Address {
    fn from((host, port): (&str, u16)) -> Self {
        let unscoped = host.split_once('%').map_or(host, |(ip, _)| ip);
        if unscoped.parse::<Ipv6Addr>().is_ok() { format!("[{host}]:{port}") } else { format!("{host}:{port}") }.into()
    }
}

impl From<(String, u16)> for Address {
    fn from((host, port): (String, u16)) -> Self {
        (host.as_str(), port).into()
    }
}

impl From<String> for Address {
    fn from(text: String) -> Self {
        Self(text.parse().ok().map(Form::Literal).or_else(|| scoped(&text)).unwrap_or(Form::Name(text)))
    }
}

/// Reads `[ip%interface]:port`.
fn scoped(text: &str) -> Option<Form> {
    let (host, port) = text.strip_prefix('[')?.split_once("]:")?;
    let (ip, interface) = host.split_once('%')?;
    let is_name = interface.contains(|c: char| !c.is_ascii_digit())
        && !interface.contains(|c: char| c.is_whitespace() || c.is_control() || "/[]%".contains(c));
    is_name.then_some(Form::Scoped(ip.parse().ok()?, interface.into(), port.parse().ok()?))
}

impl From<&str> for Address {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl<T: Clone + Into<Address>> From<&T> for Address {
    fn from(address: &T) -> Self {
        address.clone().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_and_a_port_mean_what_their_string_does() {
        for (host, text) in [("::1", "[::1]:7"), ("[::1]", "[::1]:7"), ("10.0.0.1", "10.0.0.1:7"), ("a.b", "a.b:7")] {
            assert_eq!(Address::from((host, 7)), Address::from(text));
        }
    }

    #[test]
    fn a_scope_is_a_number_or_a_name_in_every_form() {
        for host in ["fe80::1%3", "fe80::1%eth0", "fe80::1%br-7.100"] {
            let text = format!("[{host}]:7");
            let address = Address::from(&text);
            assert!(!matches!(address.0, Form::Name(_)), "{address:?}");
            assert_eq!((address.to_string(), address.port().unwrap()), (text, 7));
            assert_eq!(Address::from((host, 7)), address);
            assert_eq!(Address::from((format!("[{host}]"), 7)), address);
        }
        for host in ["fe80::1%", "fe80::1%a b", "fe80::1%a\0", "fe80::1%4294967296", "fe80::1%a%b", "fe80::x%eth0"] {
            assert!(matches!(Address::from((host, 7)).port(), Err(Error::InvalidAddress { .. })), "{host}");
        }
    }
}
