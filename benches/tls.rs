//! What mutual TLS costs, beside a plain link and beside rustls on a bare socket.
//!
//! `cargo bench --features tls --bench tls [tls[/SIZE]] [rustls]`

#[path = "tls/bare.rs"]
mod bare;
#[allow(dead_code, reason = "one authority is enough here")]
#[path = "../tests/support/pki.rs"]
mod pki;
mod support;

use pki::Authority;
use support::links::{Receiver, Sender, Workers, flood};
use support::{SMALL, interleave, is_selected};
use taskwire::tls::ClientTls;
use taskwire::{ClientConfig, ServerConfig, TaskId};

const BYTES: usize = 500_000_000;

fn main() {
    let authority = Authority::new("bench", &rustls::version::TLS13);
    for (name, scenario) in [("tls", beside_plain as fn(&Authority)), ("rustls", beside_rustls)] {
        if is_selected(name) {
            scenario(&authority);
        }
    }
}

fn secured(authority: &Authority) -> Workers {
    let client = ClientTls::from(authority.client()).server_name(pki::SERVER_NAME);
    Workers::with(ServerConfig::new().tls(authority.server()), ClientConfig::new().tls(client))
}

/// In GB/s.
fn rate(link: &mut (impl Sender, impl Receiver + Send), size: usize) -> f64 {
    BYTES as f64 / flood(link, 1, size, (BYTES / size) as u64).as_secs_f64() / 1e9
}

fn beside_plain(authority: &Authority) {
    for size in [16, SMALL, 1024, 64 * 1024].into_iter().filter(|size| is_selected(&format!("tls/{size}"))) {
        let rate = |workers: Workers| rate(&mut workers.link(TaskId(0), 1), size);
        let [plain, tls] = interleave(|| [Workers::new(), secured(authority)].map(rate));
        println!("{size} B, GB/s: plain {plain}, TLS {tls}, {:.2} of plain", tls.median() / plain.median());
    }
}

/// Both subjects get their configurations from `authority`, and so agree on the provider and the cipher suite.
fn beside_rustls(authority: &Authority) {
    const SIZE: usize = 1024;
    fn warm_rate(mut link: (impl Sender, impl Receiver + Send)) -> f64 {
        // Keeps taskwire's handshake out of the time, as the bare socket's is.
        flood(&mut link, 1, SIZE, 10_000);
        rate(&mut link, SIZE)
    }
    let suite = bare::link(authority).1.conn.negotiated_cipher_suite().unwrap().suite();
    let [bare, taskwire] = interleave(|| {
        let bare = warm_rate(bare::link(authority));
        [bare, warm_rate(secured(authority).link(TaskId(0), 1))]
    });
    let share = taskwire.median() / bare.median();
    println!("{SIZE} B with {suite:?}, GB/s: bare rustls {bare}, taskwire {taskwire}, {share:.2} of bare rustls");
}
