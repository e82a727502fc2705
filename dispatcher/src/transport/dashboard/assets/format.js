// Text formatting.

export const capitalizeText = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const formatLocalTime = (iso) => new Date(iso).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
