//! The remedies to tick, each with what it would save.

use leptos::prelude::*;
use whyoom_remedies::{
    Advice, Choice,
    each::input_size::{IMAGE, SEQUENCE},
};
use whyoom_report::words::size;

use crate::{
    app::App,
    widgets::{checkbox, note, prose},
};

/// A remedy keeps the place that it first got, so that nothing moves under the pointer.
pub fn view(app: App, advice: Memo<Option<Advice>>) -> AnyView {
    let listed = Memo::new(move |known: Option<&Vec<Choice>>| {
        let mut all = known.cloned().unwrap_or_default();
        let offers = advice.get().map_or(Vec::new(), |advice| advice.offers);
        let offered = offers.into_iter().map(|offer| offer.change.choice);
        for choice in app.spot.read().choices.iter().cloned().chain(offered) {
            // The length has a field of its own, unless an address has made it a choice.
            let is_length = [SEQUENCE.id, IMAGE.id].contains(&choice.remedy().id);
            let has_own_field = is_length && !app.spot.read().choices.contains(&choice);
            all.extend((!all.contains(&choice) && !has_own_field).then_some(choice));
        }
        all
    });
    let row = move |choice: Choice| {
        let (label, choice) = (prose(&choice.label()), StoredValue::new(choice));
        let offer = move || {
            advice
                .read()
                .as_ref()?
                .offers
                .iter()
                .find(|it| it.change.choice == choice.get_value())
                .cloned()
        };
        let is_on = app.part(move |spot| spot.choices.contains(&choice.get_value()));
        let set = move |on: bool| {
            app.spot.update(|spot| {
                spot.choices.retain(|other| !choice.get_value().replaces(other));
                spot.choices.extend(on.then(|| choice.get_value()));
            });
        };
        let mark = move || {
            offer()?
                .change
                .changes_results
                .then(|| view! { <span class="muted">" (changes results)"</span> })
        };
        let saving = move || {
            offer()?
                .saving
                .filter(|_| !is_on.get())
                .map(|(bytes, _)| format!("saves {}", size(bytes)))
        };
        let how = move || offer().filter(|_| is_on.get()).map(|it| note(&it.change.instruction));
        let label = view! { {label}{mark} }.into_any();
        view! { <div class="lever">{checkbox(label, is_on.into(), set)}<span>{saving}</span></div>{how} }
    };
    let about = "They combine. Savings are estimates, at the chosen batch size. One with no figure saves next to nothing, or needs another first.";
    view! {
        <h3>"Other changes"</h3>
        {note(about)}
        <For each=move || listed.get() key=Choice::to_string children=row />
    }
    .into_any()
}
