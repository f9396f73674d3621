const complaints = await tools.complaints();
const outcomes = await Promise.allSettled(complaints.map(complaint => tools.refund(complaint)));
return outcomes.map(outcome => outcome.status);
