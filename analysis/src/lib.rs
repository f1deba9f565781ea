//! Trace in, answers out.
//!
//! [`Analysis::new`] streams over a trace twice, first to find its steps and then to attribute its
//! memory, and reduces it to a [`Digest`]. [`findings`] reads only that. Timelines, moments and
//! projections go back to the trace for the spans that they need.
//!
//! Nothing here touches a file, a clock or the DOM, so the terminal and the page run the same code.
//!
//! ```
//! use whyoom_analysis::{Analysis, findings};
//! use whyoom_trace::{Ending, Journal, Writer};
//!
//! let trace = Journal::default().finish(Writer::deflate(1), Ending::Finished)?;
//! let analysis = Analysis::new(trace, &mut |_share_done| {})?;
//! assert!(findings::find(&analysis.digest, None).is_empty());
//! # Ok::<(), whyoom_trace::Error>(())
//! ```

mod catalog;
pub mod categories;
pub mod digest;
pub mod findings;
mod holders;
pub mod inspect;
mod ledger;
pub mod projection;
pub mod report;
mod rhythm;
pub mod share;
mod survey;
pub mod timeline;
pub mod words;

use whyoom_trace::{Ending, Error, Fact, Result, SiteId, Trace};

pub use crate::digest::Digest;
use crate::{catalog::Catalog, categories::Profile, rhythm::Rhythm, survey::Survey};

pub struct Analysis {
    pub digest: Digest,
    /// The digest came with the trace, which has only some of its events.
    pub is_thinned: bool,
    catalog: Catalog,
    survey: Survey,
    /// By site.
    profiles: Vec<Profile>,
}

impl Analysis {
    /// `progress` gets the share of the work that is done.
    pub fn new(trace: Trace, progress: &mut dyn FnMut(f64)) -> Result<Self> {
        /// The first pass keeps no ledger, so it takes about this share of the time.
        const FIRST_PASS: f64 = 0.35;
        let catalog = Catalog::new(trace);
        let end = catalog.trace.end().max(1) as f64;
        let rhythm = rhythm::find(&catalog, &mut |done| progress(FIRST_PASS * done as f64 / end))?;
        let survey = Survey::take(&catalog, &rhythm, &mut |done| {
            progress(FIRST_PASS + (1.0 - FIRST_PASS) * done as f64 / end)
        })?;
        let profiles = categories::profiles(&catalog, &survey, |site| {
            graph_is_unused(&catalog, &survey, &rhythm, site)
        });
        let stored = catalog
            .facts(|fact| if let Fact::Digest(json) = fact { Some(json) } else { None })
            .last();
        let stored = stored.map(|json| share::read_digest(json)).transpose()?;
        let mut analysis = Analysis {
            digest: Digest::default(),
            is_thinned: stored.is_some(),
            catalog,
            survey,
            profiles,
        };
        analysis.digest = match stored {
            Some(_) if !analysis.catalog.trace.intact => {
                return Err(Error::Damaged("the shared trace is cut short or altered"));
            }
            Some(digest) => digest,
            None => analysis.make_digest()?,
        };
        analysis.adopt_excerpts();
        Ok(analysis)
    }

    pub fn trace(&self) -> &Trace {
        &self.catalog.trace
    }
}

/// Whether a site's nodes are known never to be run. In a step that was cut off, they may not
/// have had their chance yet.
fn graph_is_unused(catalog: &Catalog, survey: &Survey, rhythm: &Rhythm, site: SiteId) -> bool {
    let (tables, used) = (catalog.tables(), &survey.sites[site.index()]);
    let outside_training = match rhythm {
        Rhythm::Loops(loops) => {
            loops.iter().any(|one| one.trains && !one.body.spans(tables, tables.site(site).stack))
        }
        _ => false,
    };
    let finished_a_step = survey.histories[site.index()].first_step.is_some();
    let had_its_chance =
        finished_a_step || outside_training || catalog.ending == Some(Ending::Finished);
    used.nodes_made > 0 && used.nodes_used == 0 && tables.site(site).grad_enabled && had_its_chance
}
