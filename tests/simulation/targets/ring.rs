//! A peer in shared memory that changes its positions between any two looks at them.

use crate::dice::Dice;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::sync::{Arc, Mutex};
use taskwire::internals::ring::{Memory, Rings, Word, Words};

struct Peer(Mutex<State>);

struct State {
    script: Vec<u8>,
    /// The words of the side under test.
    told: [u32; 4],
    /// The last of each that the peer has shown.
    shown: [u32; 4],
}

impl Words for Peer {
    fn store(&self, word: Word, position: u32) {
        self.0.lock().unwrap().told[word as usize] = position;
    }

    /// Mostly it is near one of the other side's, on either side of what is legal.
    fn load(&self, word: Word) -> u32 {
        let state = &mut *self.0.lock().unwrap();
        let mut byte = || state.script.pop().unwrap_or(0);
        state.shown[word as usize] = match byte() as usize {
            base @ ..240 => state.told[base % 4].wrapping_add_signed((byte() as i8).into()),
            _ => u32::from_le_bytes([byte(), byte(), byte(), byte()]),
        };
        state.shown[word as usize]
    }
}

/// An access outside either ring panics.
struct Heap {
    peer: Arc<Peer>,
    own: Vec<u8>,
    peers: Vec<u8>,
}

impl Memory for Heap {
    type Words = Peer;

    fn words(&self) -> &Arc<Peer> {
        &self.peer
    }

    fn own_len(&self) -> usize {
        self.own.len()
    }

    fn peer_len(&self) -> usize {
        self.peers.len()
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.own[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.peers[offset..][..into.len()]);
    }
}

/// `None` after an error that drops the connection.
fn count(outcome: io::Result<usize>) -> Option<u32> {
    match outcome.map_err(|error| error.kind()) {
        Ok(count @ 1..) => Some(count as u32),
        Err(ErrorKind::WouldBlock) => Some(0),
        Err(ErrorKind::InvalidData) => None,
        other => panic!("{other:?}"),
    }
}

/// Whatever the peer shows, no access leaves its ring, the stream neither skips nor repeats, and no call moves more
/// than the peer has allowed.
pub fn ring(input: &[u8]) {
    // The calls come from the front of the input, and the peer's words from its end.
    let dice = &mut Dice::Scripted(input);
    let peer = Arc::new(Peer(Mutex::new(State { script: input.to_vec(), told: [0; 4], shown: [0; 4] })));
    let (own_len, peer_len) = (dice.pick(&[2, 16, 64]), dice.pick(&[2_u8, 16, 64]));
    let mut rings = Rings::new(Heap { peer: peer.clone(), own: vec![0; own_len], peers: (0..peer_len).collect() });
    let (mut written, mut read) = (0_u32, 0_u32);
    let shown = |word: Word| peer.0.lock().unwrap().shown[word as usize];
    while !dice.is_spent() {
        let len = dice.size(1..=80);
        let (mut bytes, cut): (Vec<u8>, _) = ((written..).take(len).map(|it| it as u8).collect(), dice.size(0..=len));
        let (first, second) = bytes.split_at_mut(cut);
        match dice.index(3) {
            0 => {
                let Some(count) = count(rings.write(&[IoSlice::new(first), IoSlice::new(second)])) else { return };
                assert!((written..written + count).all(|at| rings.memory().own[at as usize % own_len] == at as u8));
                written += count;
                assert!(count == 0 || written.wrapping_sub(shown(Word::Read)) as usize <= own_len);
            }
            1 => {
                let Some(count) = count(rings.read(&mut [IoSliceMut::new(first), IoSliceMut::new(second)])) else {
                    return;
                };
                assert!((read..).zip(&bytes[..count as usize]).all(|(at, byte)| at as u8 % peer_len == *byte));
                assert!(count <= shown(Word::Written).wrapping_sub(read).min(peer_len.into()));
                read += count;
            }
            _ => assert_eq!(rings.watch().announce(), shown(Word::Written) != read),
        }
        let told = peer.0.lock().unwrap().told;
        assert_eq!((told[Word::Written as usize], told[Word::Read as usize]), (written, read));
    }
}
