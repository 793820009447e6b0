// Applies the chosen theme before the page is first painted. `dashboard.js` has the switch.
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
