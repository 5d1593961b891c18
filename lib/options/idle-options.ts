export { refuseIdleOptions, type Target } from './settings.js';
