export { checkOptions } from './settings.js';
